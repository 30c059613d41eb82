"""A ClientApp that trains with PyTorch on the first `pytorch-nodes` nodes, and with fedort on the rest.

Without PyTorch nodes, `app = fedort.flower.client_app(experiment)` is all that an app needs.
"""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

import fedort.flower
from spirals import experiment

onnx_app = fedort.flower.client_app(experiment)
app = ClientApp()


@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    if context.node_config["partition-id"] >= context.run_config["pytorch-nodes"]:
        return onnx_app(message, context)
    from spirals import pytorch_client

    return pytorch_client.app(message, context)
