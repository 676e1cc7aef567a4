"""The concept pool for `group_by`: concepts that all entities share, and an active concept for each entity."""
