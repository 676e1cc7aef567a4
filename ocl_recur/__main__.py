"""Entry point for `python -m ocl_recur`, which is equivalent to the `ocl-recur` command."""

from ocl_recur.cli import main

if __name__ == "__main__":
    main()
