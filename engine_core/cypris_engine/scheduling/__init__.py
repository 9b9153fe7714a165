"""What each step computes: the scheduler, and beside it a module for each thing that it must take into account."""
