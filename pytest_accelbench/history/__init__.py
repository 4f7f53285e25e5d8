"""Many commits: the steps in saved runs, and bisection."""
