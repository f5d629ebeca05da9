! The same calls through each of Fortran's three bindings, chosen with -DF08, -DMODULE or neither.
program bindings
#if defined(F08)
  use mpi_f08
#elif defined(MODULE)
  use mpi
#endif
  implicit none
#if !defined(F08) && !defined(MODULE)
  include 'mpif.h'
#endif
  integer :: rank, ranks, error, i, matrix(3, 4), pair(2), prefix(2)
  double precision :: sums(2)
  logical :: flags(2)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)

  sums = [1d0, 0.5d0]
  call MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  if (any(sums /= [1d0, 0.5d0] * ranks)) stop 1

  ! A row is not contiguous.
  matrix = rank
  if (rank == 0) matrix(2, :) = [(10 + i, i = 1, 4)]
  call MPI_Bcast(matrix(2, :), 4, MPI_INTEGER, 0, MPI_COMM_WORLD, error)
  if (any(matrix(2, :) /= [11, 12, 13, 14]) .or. any(matrix(1, :) /= rank)) stop 2

  flags = [.true., rank == 0]
  call MPI_Allreduce(MPI_IN_PLACE, flags, 2, MPI_LOGICAL, MPI_LAND, MPI_COMM_WORLD, error)
  if (.not. flags(1) .or. flags(2)) stop 3

  pair = [min(rank, 1), rank]
  call MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2INTEGER, MPI_MAXLOC, MPI_COMM_WORLD, error)
  if (any(pair /= [1, 1])) stop 4

  call MPI_Scan([1, 2], prefix, 2, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (any(prefix /= [1, 2] * (rank + 1))) stop 5

  if (rank == 0) print '(a)', 'expecting 6'
  call MPI_Finalize(error)
end program
