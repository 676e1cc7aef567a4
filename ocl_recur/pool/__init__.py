"""The concept pool, which is the default method. `method.py` has its main loop."""
