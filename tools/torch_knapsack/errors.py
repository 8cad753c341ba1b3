class ToolError(Exception):
    """A failure that the user can act on: shown as one message, with no traceback."""
