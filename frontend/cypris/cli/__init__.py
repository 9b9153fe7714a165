"""The `cypris` command. Its modules import little at the top, so that --help is instant."""
