"""Golden bundles: the fixtures as plain files, and the gate that keeps released ones from changing."""
