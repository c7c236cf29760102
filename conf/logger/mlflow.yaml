# MLflow, at logger.tracking_uri or $MLFLOW_TRACKING_URI.
name: mlflow
