//! Finds the line of the user's program that is making a call, for stall reports.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tutti::raw::CallSite;

pub struct Recorder {
    site: Option<Arc<CallSite>>,
    /// `sys._getframe`.
    get_frame: Py<PyAny>,
    /// The directories whose code is not the user's.
    libraries: Vec<String>,
}

impl Recorder {
    pub fn new(py: Python<'_>, site: Option<Arc<CallSite>>, libraries: Vec<String>) -> PyResult<Self> {
        Ok(Self { site, get_frame: py.import("sys")?.getattr("_getframe")?.unbind(), libraries })
    }

    /// Records the innermost frame outside the libraries, leaving out the first `skipped` frames.
    pub fn record(&self, py: Python<'_>, skipped: u32) {
        // A call is not worth failing for a stack without such a frame, or a path that is not UTF-8.
        _ = self.try_record(py, skipped);
    }

    fn try_record(&self, py: Python<'_>, skipped: u32) -> PyResult<()> {
        let Some(site) = &self.site else { return Ok(()) };
        let mut frame = self.get_frame.bind(py).call1((skipped,))?;
        while !frame.is_none() {
            let file = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?;
            let file = file.cast::<PyString>()?.to_str()?;
            if !self.libraries.iter().any(|library| file.starts_with(library)) {
                site.set(file, frame.getattr(intern!(py, "f_lineno"))?.extract()?);
                break;
            }
            frame = frame.getattr(intern!(py, "f_back"))?;
        }
        Ok(())
    }
}
