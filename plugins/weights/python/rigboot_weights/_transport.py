"""Tells the user how a rank reaches the others."""

import logging
import warnings

from . import _native


class TcpFallbackWarning(RuntimeWarning):
    """The job was left to choose its provider, and could not use RDMA."""


def announce(rank: _native.Sender | _native.Receiver) -> tuple[str, str]:
    """Returns the provider and the device of a rank that has just joined."""
    provider, device, warning = rank.transport()
    logging.getLogger(__package__).info("this rank uses %s on %s", provider, device)
    if warning is not None:
        text = f'{warning}. To accept TCP, pass Job(provider="tcp").'
        try:
            warnings.warn(text, TcpFallbackWarning, stacklevel=3)
        except TcpFallbackWarning:
            # A filter has made it an error. The other ranks would see only a lost connection.
            rank.close(warning)
            raise
    return provider, device
