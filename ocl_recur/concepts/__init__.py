"""The concept store, the concept transition model, and replay buffers."""
