"""`python -m cypris` is the `cypris` command."""

from cypris.cli.main import main

if __name__ == "__main__":
    main()
