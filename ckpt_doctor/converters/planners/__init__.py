"""One planner for each kind of output. A planner decides every file, and reads no weight."""
