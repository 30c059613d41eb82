"""A ServerApp that trains the experiment's model with Flower's own FedAvg, and exports it as ONNX."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedort.flower
from spirals import experiment

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = experiment(context)
    result = FedAvg().start(
        grid,
        fedort.flower.initial_arrays(settings),
        num_rounds=settings.rounds,
        evaluate_fn=fedort.flower.evaluate_fn(settings) if settings.data.test else None,
    )
    print("wrote", fedort.flower.export(settings, result, context.run_config["output"]).resolve())
