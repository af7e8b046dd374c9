"""How the simulator fails. CuPy raises its own error, whose text is that of one of these."""


class NotSimulatedError(Exception):
    """Valid CUDA, perhaps, that the simulator does not know and will not guess at."""


class DeviceError(Exception):
    """What a real device would refuse, or compute wrongly."""
