"""What the operations share: checks, dispatch, autograd wiring, and the tools of each kind of kernel."""
