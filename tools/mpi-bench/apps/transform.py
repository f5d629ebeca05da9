"""transform.py SIDE ROUNDS: differentiates a wave on a cube with mpi4py-fft, again and again."""

import sys

import numpy as np
from mpi4py import MPI  # type: ignore[import-not-found]
from mpi4py_fft import PFFT, newDistArray  # type: ignore[import-not-found]

side, rounds = map(int, sys.argv[1:])
fft = PFFT(MPI.COMM_WORLD, (side, side, side), dtype=float, grid=(-1,), planner_effort="FFTW_ESTIMATE")
x, y, z = (2 * np.pi * index / side for index in np.ogrid[fft.local_slice(False)])
wave = newDistArray(fft, False)
wave[:] = np.sin(3 * x + 2 * y + z)
factor = 1j * np.fft.fftfreq(side, 1 / side)[fft.local_slice(True)[0], None, None]

for _ in range(rounds):
    derivative = fft.backward(factor * fft.forward(wave))

error = np.abs(derivative - 3 * np.cos(3 * x + 2 * y + z)).max()
if not error < 1e-10:
    sys.exit(f"the derivative is off by {error}")
squares = MPI.COMM_WORLD.reduce(float(np.sum(derivative**2)))
if MPI.COMM_WORLD.rank == 0:
    print("checksum", squares)
