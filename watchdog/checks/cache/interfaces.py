from .prober import Prober

Probes = Prober
