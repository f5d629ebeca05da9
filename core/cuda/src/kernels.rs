//! The loaded kernels of one GPU.

use std::ffi::CString;
use std::ptr;

use cudarc::driver::sys;
use tutti_component::{Error, Result, Scalar};

use crate::Gpu;
use crate::cache::compile_once;
use crate::driver::{cu, driver};

/// A kernel for each type that CUDA has, and one that only moves bytes.
pub(crate) struct Kernels(Vec<(Option<Scalar>, usize)>);

pub(crate) fn has_kernel(scalar: Scalar) -> bool {
    !matches!(scalar, Scalar::Float128 | Scalar::Float128Complex)
}

impl Gpu {
    /// Loads all kernels, since loading one later would wait for every stream, even a held one.
    pub fn load_kernels(&self) -> Result<()> {
        self.kernel(None).map(drop)
    }

    pub(crate) fn kernel(&self, scalar: Option<Scalar>) -> Result<sys::CUfunction> {
        let Kernels(all) =
            self.kernels.get_or_init(|| self.enter(|| load(self))).as_ref().map_err(Error::clone)?;
        let (_, function) = all.iter().find(|(of, _)| *of == scalar).expect("a job has a type with a kernel");
        Ok(ptr::with_exposed_provenance_mut(*function))
    }
}

fn load(gpu: &Gpu) -> Result<Kernels> {
    let mut module = ptr::null_mut();
    compile_once(gpu.architecture, driver()?.version, |image| {
        // SAFETY: the image is whole, and the pointer is to a local.
        unsafe { cu!(cuModuleLoadData(&mut module, image.as_ptr().cast())) }.map_err(|error| {
            error.during("loading kernels, for which NVRTC must be no newer than the driver")
        })
    })?;
    let scalars = (0..).map_while(Scalar::from_repr).filter(|&scalar| has_kernel(scalar));
    let find = |scalar: Option<Scalar>| {
        let name = scalar.map_or("move_bytes".into(), |scalar| format!("reduce_{scalar}"));
        let (name, mut function) = (CString::new(name).expect("it has no NUL"), ptr::null_mut());
        // SAFETY: the module is never unloaded, and the pointers are to locals.
        unsafe { cu!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }?;
        Ok((scalar, function.expose_provenance()))
    };
    scalars.map(Some).chain([None]).map(find).collect::<Result<_>>().map(Kernels)
}
