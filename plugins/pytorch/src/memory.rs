//! Zero-copy memory for tensors.

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use tutti::ZeroCopy;

#[pyclass(frozen, module = "tutti_ccl._native")]
pub struct Memory {
    #[pyo3(get)]
    address: usize,
    _buffer: ZeroCopy<u8>,
}

#[pymethods]
impl Memory {
    #[new]
    fn new(py: Python<'_>, len: usize) -> PyResult<Self> {
        let buffer = py.detach(|| ZeroCopy::<u8>::zeroed(len));
        let mut buffer = buffer.map_err(|error| PyMemoryError::new_err(format!("Tutti: {error}")))?;
        Ok(Self { address: buffer.as_mut_ptr().expose_provenance(), _buffer: buffer })
    }
}
