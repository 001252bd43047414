/// A request makes some twenty small allocations. Huge pages are off, since they would make idle buffers resident.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tarpit::cli::main()
}
