"""Terms: the columns that a model builds from its inputs."""

from __future__ import annotations

from xpfit._features.polynomial import Polynomial
from xpfit._features.simple import Interaction, Sinusoid, Sqrt

#: The terms that a file can hold, by the name that they have there.
TERMS = {kind.__name__: kind for kind in (Interaction, Polynomial, Sinusoid, Sqrt)}
