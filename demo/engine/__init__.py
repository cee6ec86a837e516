"""The process that holds the models, and the queue in front of it."""
