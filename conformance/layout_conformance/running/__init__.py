"""Running a configuration: the bench, the kinds of case, and the runner that plans and judges them."""
