"""The routes that change what an engine serves: its adapters and its model."""
