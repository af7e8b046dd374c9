"""The kernel as `torch.library` operators, and the routes that serve what a bare call cannot.

That is torch.compile, the profiler, autograd, autocast and a default device. Only the first two
need the dispatcher, which costs microseconds: the others call an operator's function directly.
"""
