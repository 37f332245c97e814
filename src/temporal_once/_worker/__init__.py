"""Where the guard meets Temporal: the plugin, its interceptor, activities and sweeper."""
