"""poisson.py SIDE SOLVES: solves Poisson's equation on a square grid with PETSc's conjugate gradients."""

import sys

from petsc4py import PETSc  # type: ignore[import-not-found]

side, solves = map(int, sys.argv[1:])
matrix = PETSc.Mat().createAIJ([side * side, side * side], nnz=5)
for point in range(*matrix.getOwnershipRange()):
    y, x = divmod(point, side)
    around = [(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)]
    neighbours = [j * side + i for i, j in around if 0 <= i < side and 0 <= j < side]
    matrix.setValues([point], [point, *neighbours], [4.0] + [-1.0] * len(neighbours))
matrix.assemble()

solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-10)

solution, right_side = matrix.createVecs()
expected = solution.duplicate()
expected.setRandom()
matrix.mult(expected, right_side)
for _ in range(solves):
    solver.solve(right_side, solution)

error = (solution - expected).norm() / expected.norm()
if not error < 1e-5:
    sys.exit(f"the solution is off by {error}")
PETSc.Sys.Print("checksum", solution.norm())
