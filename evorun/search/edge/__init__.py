"""EDGE: evolves a graph ensemble on its members' out-of-fold predictions."""

# Workers import these before their first fit is timed. The list is here so that the CLI can start
# workers before its own slow imports.
WORKER_MODULES = (
    "evorun.search.edge.fit_job",
    "evorun.search.edge.feature_job",
    "sklearn.ensemble",
    "sklearn.linear_model",
    "lightgbm",
)
