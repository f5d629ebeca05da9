//! Finds the MPI library among the loaded objects, and symbols in it.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::LazyLock;

/// The paths of the shared objects that are loaded now.
pub fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object with a name, and `paths` is the vector below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths.retain(|path| !path.is_empty());
    paths
}

/// Where symbols are looked up: a handle of `dlopen` that is never closed, or one of its pseudo-handles.
#[derive(Clone, Copy)]
struct Scope(usize);

impl Scope {
    fn of_loaded(path: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD` no code runs.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self(handle as usize))
    }

    fn find(self, name: &str) -> Option<usize> {
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open. `dlerror` clears a failure, which the program could take for its own.
        let address = unsafe {
            let address = libc::dlsym(self.0 as *mut c_void, name.as_ptr());
            libc::dlerror();
            address
        };
        (!address.is_null()).then_some(address as usize)
    }
}

/// The path of the object that holds `address`.
fn owner(address: usize) -> Option<CString> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: zeros are a valid `Dl_info`, and a name that `dladdr` gives is a string.
    unsafe {
        libc::dladdr(ptr::without_provenance(address), info.as_mut_ptr());
        let path = info.assume_init().dli_fname;
        (!path.is_null()).then(|| CStr::from_ptr(path).into())
    }
}

/// The first definition of `name` outside this code's own object. Python loads an MPI without adding
/// it to the global scope, so each object is asked as well.
fn search(name: &str) -> Option<usize> {
    let own = owner(search as fn(_) -> _ as usize);
    let objects = std::iter::once_with(loaded_objects).flatten().filter_map(|path| Scope::of_loaded(&path));
    let scopes = [Scope(libc::RTLD_NEXT as usize)].into_iter().chain(objects);
    scopes.filter_map(|scope| scope.find(name)).find(|&address| owner(address) != own)
}

static LIBRARY: LazyLock<Option<(CString, Scope)>> = LazyLock::new(|| {
    let path = owner(search("PMPI_Comm_rank")?)?;
    let scope = Scope::of_loaded(&path)?;
    Some((path, scope))
});

/// The file of the MPI library, unless none has a profiling interface. The first call decides.
pub fn library_path() -> Option<&'static CStr> {
    LIBRARY.as_ref().map(|(path, _)| &**path)
}

/// The MPI library's own definition of `name`.
pub fn symbol(name: &str) -> Option<usize> {
    match &*LIBRARY {
        Some((_, scope)) => scope.find(name),
        // The stubs with which some programs run serially have only the `MPI_` names.
        None => search(name),
    }
}

/// A profiler's definition of `name` that comes after this code's own.
pub fn profiler(name: &str) -> Option<usize> {
    Scope(libc::RTLD_NEXT as usize).find(name).filter(|&next| Some(next) != symbol(name))
}

/// The address of one of the MPI library's variables. A program may hold the copy that is in use.
pub(crate) fn variable(name: &str) -> Option<usize> {
    let original = symbol(name)?;
    Some(Scope(libc::RTLD_DEFAULT as usize).find(name).unwrap_or(original))
}
