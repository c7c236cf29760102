# A small model-written set that suits the stage, until data.path or data.sources names another.
path: null
