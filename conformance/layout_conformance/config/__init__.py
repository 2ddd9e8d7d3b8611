"""Find and read the configuration. `discovery` stays light, because the plugin always imports it."""
