"""Pure decisions: changes and rules in, a verdict out. No file, clock, environment or process."""
