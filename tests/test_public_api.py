"""The public names and signatures. Once released they must keep working, so only add to this list."""

import inspect

import fedort

PINNED = """
Activity(stage, round, done, total, loss=None)
Activity.loss
Client(server, data, *, id=None, credential=None, insecure=False, state_dir=None, model=None,
    engine='auto', device='cpu', threads=1, wait=None, max_bytes=4294967296, secure_only=False,
    min_cohort=None, eligible=None, on_progress=None)
Client.__enter__()
Client.check()
Client.predictor()
Client.run()
Client.start()
Client.stop()
Client.wait(timeout=None)
DivergedError < InputError
Experiment
Experiment.callbacks
Experiment.compression
Experiment.data
Experiment.eval_every
Experiment.fleet
Experiment.from_dict(table)
Experiment.keep_best
Experiment.keep_rounds
Experiment.load(path, overrides=None)
Experiment.local
Experiment.model
Experiment.override(overrides)
Experiment.privacy
Experiment.round
Experiment.rounds
Experiment.seed
Experiment.server
Experiment.stopping
Experiment.strategy
Experiment.to_dict()
FedortError < Exception
InputError < FedortError, ValueError
Predictor(source, *, round=None, provider='cpu', threads=0)
Predictor.__call__(*inputs, **named)
Round(metrics, weights, clients)
Round.stop()
Run(folder)
Run.best_round
Run.experiment
Run.export(path, round=None, client=None)
Run.kept_rounds
Run.label_counts
Run.metrics
Run.weights(round=None, client=None)
Server(experiment, output, *, listen, credential=None, insecure=False, status=None, engine='auto',
    strategy=None, callbacks=(), on_round=None)
Server.__enter__()
Server.address
Server.run()
Server.start()
Server.status_url
Server.stop()
Server.wait(timeout=None)
Trainer(bundle, *, optimizer='sgd', lr=0.01, momentum=0.0, weight_decay=None, betas=(0.9, 0.999),
    eps=1e-08, seed=0, engine='auto', device='cpu', threads=1, fused=False, schema=None)
Trainer.backward(batch)
Trainer.evaluate(data)
Trainer.export(path)
Trainer.fit(data, *, epochs=None, steps=None, batch_size=32, on_step=None)
Trainer.get_vector()
Trainer.gradients
Trainer.lr
Trainer.manifest
Trainer.reset_optimizer()
Trainer.set_vector(vector, manifest=None)
Trainer.step(batch)
Trainer.update()
Trainer.weights
prepare(source, output, **model)
report(sources, output, *, tensorboard=None)
simulate(experiment, output, *, workers=None, backend='processes', address=None, engine='auto',
    device='cpu', data=None, strategy=None, callbacks=(), on_round=None)
strategies.Aggregate(round, weights, delta)
strategies.Buffered(concurrency=None, max_staleness=None)
strategies.Buffered.concurrency
strategies.Buffered.max_staleness
strategies.ControlVariates
strategies.Krum(byzantine, keep=1)
strategies.Krum.keep
strategies.Krum.least_clients
strategies.Krum.reduce(updates)
strategies.Median()
strategies.Median.reduce(updates)
strategies.NormalizedSteps
strategies.NormalizedSteps.effective(steps, momentum)
strategies.Proximal
strategies.Proximal.mu
strategies.Reducer(*args, **kwargs)
strategies.Reducer.reduce(updates)
strategies.ServerAdagrad
strategies.ServerAdam(lr=0.01, beta1=0.9, beta2=0.99, tau=0.001)
strategies.ServerAdam.beta1
strategies.ServerAdam.beta2
strategies.ServerAdam.lr
strategies.ServerAdam.step(aggregate, state)
strategies.ServerAdam.tau
strategies.ServerMomentum(lr=1.0, momentum=0.9)
strategies.ServerMomentum.lr
strategies.ServerMomentum.momentum
strategies.ServerMomentum.step(aggregate, state)
strategies.ServerRule(*args, **kwargs)
strategies.ServerRule.step(aggregate, state)
strategies.ServerSgd(lr=1.0)
strategies.ServerSgd.lr
strategies.ServerSgd.step(aggregate, state)
strategies.ServerYogi
strategies.Strategy(*, local_rule=None, weighted=True, reducer=None, server_rule=<factory>, buffered=None)
strategies.Strategy.buffered
strategies.Strategy.local_rule
strategies.Strategy.reducer
strategies.Strategy.weighted
strategies.TrimmedMean(trim=0.1)
strategies.TrimmedMean.reduce(updates)
strategies.TrimmedMean.trim
strategies.Updates(file, size, changes)
strategies.Updates.blocks()
strategies.Updates.examples(client)
strategies.Updates.loss(client)
sweep(experiment, output, *, grid=None, seeds=None, overrides=None, tensorboard=None, watch=None,
    **options)
tensorboard(folder)
"""


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def describe(name, thing):
    if inspect.isroutine(thing):
        yield name + signature(thing)
    elif name == "strategies":
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        yield name + (signature(thing.__init__) if "__init__" in vars(thing) else "")
        for member in sorted(vars(thing)):
            if not member.startswith("_") or member in ("__call__", "__enter__"):
                yield from describe(f"{name}.{member}", getattr(thing, member))


def surface():
    return [line for name in fedort.__all__ for line in describe(name, getattr(fedort, name))]


def test_names_and_signatures():
    assert surface() == PINNED.strip().replace("\n    ", " ").splitlines()
    assert dir(fedort) == sorted(fedort.__all__)
    assert not hasattr(fedort, "Coordinator")


def test_importing_fedort_loads_no_heavy_library(cli):
    script = "import sys, fedort.cli; print({'numpy', 'onnx', 'onnxruntime', 'grpc'} & sys.modules.keys())"
    assert cli.python("-c", script).exits(0).stdout == "set()\n"
