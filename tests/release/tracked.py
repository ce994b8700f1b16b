"""What MLflow holds of a run, from which a later release must go on. Its database is too large to store."""


def dump_mlflow(database):
    """The only run of the experiment: its tags, and each chart's steps."""
    client = _client(database)
    (run,) = client.search_runs([client.get_experiment_by_name("stored").experiment_id])
    charts = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {
        "tags": {name: value for name, value in run.data.tags.items() if not name.startswith("mlflow.")},
        "steps": {name: sorted(point.step for point in points) for name, points in charts.items()},
    }


def restore_mlflow(database, dumped):
    from mlflow.entities import Metric

    client = _client(database)
    run = client.create_run(client.create_experiment("stored"), tags=dumped["tags"])
    points = [Metric(name, 0, 0, step) for name, steps in dumped["steps"].items() for step in steps]
    client.log_batch(run.info.run_id, points, synchronous=True)


def _client(database):
    from mqrl.tracking.mlflow import MlflowClient  # with its telemetry off

    return MlflowClient(f"sqlite:///{database}")
