"""The one way from a model to its planned loss, which every integration takes."""
