"""The inputs, plans and tolerances of every role. The suite revision covers all of this folder."""
