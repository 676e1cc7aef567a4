"""The `live` command: online prediction and training on JSON Lines."""
