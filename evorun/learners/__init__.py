"""The learner families of an ensemble, and the preprocessing of their inputs."""
