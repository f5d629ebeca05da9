//! Compiles the kernels with NVRTC, and keeps the result on disk.

use std::ffi::{CStr, CString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, io, process, ptr};

use cudarc::nvrtc::sys::{self, nvrtcResult};
use tutti_component::{Result, bail};

const SOURCE: &str = concat!(include_str!("kernels.cu"), "\0");
/// A fused multiply-add would round a complex product differently from a processor.
const OPTIONS: [&CStr; 3] = [c"--std=c++17", c"--device-int128", c"--fmad=false"];
/// What is compiled for a GPU that is newer than NVRTC. The driver then translates it.
const PORTABLE: &str = "compute_75";

/// Whether NVRTC can be loaded.
pub fn has_compiler() -> bool {
    // SAFETY: loading NVRTC runs only its own initialisers.
    static IS_PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    *IS_PRESENT
}

/// The image of all kernels for a compute capability, such as 90.
pub fn compile(architecture: u32) -> Result<Vec<u8>> {
    if !has_compiler() {
        bail!(
            NoResource,
            "reductions on a GPU need NVRTC; put the directory of libnvrtc.so on LD_LIBRARY_PATH"
        );
    }
    match compile_for(&format!("sm_{architecture}")) {
        Err((nvrtcResult::NVRTC_ERROR_INVALID_OPTION, _)) => compile_for(PORTABLE),
        outcome => outcome,
    }
    .or_else(|(result, log)| bail!(Failed, "NVRTC cannot compile the kernels ({result:?}): {log}"))
}

fn compile_for(target: &str) -> Result<Vec<u8>, (nvrtcResult, String)> {
    let option = CString::new(format!("--gpu-architecture={target}")).expect("it has no NUL");
    let options: Vec<_> = OPTIONS.iter().chain([&&*option]).map(|option| option.as_ptr()).collect();
    let mut program = ptr::null_mut();
    // SAFETY: the strings end in NUL, and each buffer has the size that NVRTC asked for.
    unsafe {
        let source = SOURCE.as_ptr().cast();
        match sys::nvrtcCreateProgram(
            &mut program,
            source,
            c"kernels.cu".as_ptr(),
            0,
            ptr::null(),
            ptr::null(),
        ) {
            nvrtcResult::NVRTC_SUCCESS => {}
            result => return Err((result, String::new())),
        }
        let fetch = |measure: unsafe fn(_, _) -> _, read: unsafe fn(_, _) -> _| {
            let mut len = 0;
            let _: nvrtcResult = measure(program, &raw mut len);
            let mut bytes = vec![0u8; len];
            let _: nvrtcResult = read(program, bytes.as_mut_ptr().cast());
            bytes
        };
        let outcome = match sys::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()) {
            nvrtcResult::NVRTC_SUCCESS if target == PORTABLE => {
                Ok(fetch(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX))
            }
            nvrtcResult::NVRTC_SUCCESS => Ok(fetch(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)),
            result => {
                let log = fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
                Err((result, String::from_utf8_lossy(&log).trim_end_matches('\0').into()))
            }
        };
        _ = sys::nvrtcDestroyProgram(&mut program);
        outcome
    }
}

fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Gives `load` the image, from the user's cache if an earlier run has loaded it too.
pub(crate) fn compile_once(
    architecture: u32,
    driver_version: i32,
    mut load: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let home = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let Some(directory) =
        home.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|cache| cache.join("tutti"))
    else {
        return load(&compile(architecture)?);
    };
    let path = directory
        .join(format!("sm_{architecture}-{:016x}.kernels", digest((SOURCE, OPTIONS, driver_version))));
    // The driver trusts an image blindly, so each ends in a checksum.
    let stored = fs::read(&path).unwrap_or_default();
    if let Some((image, _)) =
        stored.split_last_chunk().filter(|(image, sum)| digest(image).to_le_bytes() == **sum)
    {
        return load(image);
    }
    let image = compile(architecture)?;
    load(&image)?;
    let store = || -> io::Result<()> {
        let draft = path.with_extension(format!("{}.{:?}", process::id(), std::thread::current().id()));
        fs::create_dir_all(&directory)?;
        fs::write(&draft, [&image[..], &digest(&image[..]).to_le_bytes()].concat())?;
        fs::rename(draft, &path)
    };
    store().unwrap_or_else(|error| tracing::info!("cannot keep the kernels in {}: {error}", path.display()));
    Ok(())
}
