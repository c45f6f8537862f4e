"""The four moments at which rules see a program: capture, forward, kernel and joint."""
