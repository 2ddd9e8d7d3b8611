"""What every check starts from: the matrix that a subject used or wrote, and the simplest input that fails."""
