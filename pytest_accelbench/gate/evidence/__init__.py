"""What the pairs have found so far: for each figure, for each case, and for each test."""
