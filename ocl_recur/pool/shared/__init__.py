"""The concept pool for images: one network learns from all concepts, and only conflicting labels get their own head."""
