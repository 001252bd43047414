//! tarpit as a library: checks that a client's timer fires when its server hangs.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

/// The code under test.
fn ping(server: SocketAddr) -> std::io::Result<[u8; 4]> {
    let mut connection = TcpStream::connect(server)?;
    connection.set_read_timeout(Some(Duration::from_secs(1)))?;
    connection.write_all(b"ping")?;
    let mut reply = [0; 4];
    connection.read_exact(&mut reply).map(|()| reply)
}

fn start_echo_server() -> std::io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|peer| drop(std::io::copy(&mut &peer, &mut &peer)))
    });
    Ok(address)
}

#[cfg_attr(test, test)]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let proxy = tarpit::Proxy::start(&format!("tcp://{}", start_echo_server()?))?;
    assert_eq!(&ping(proxy.address())?, b"ping");

    proxy.set_rule("stuck", "hang: response")?;
    assert_eq!(ping(proxy.address()).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
    assert_eq!(proxy.fired("stuck"), Some(1));

    proxy.remove_rule("stuck")?;
    assert_eq!(&ping(proxy.address())?, b"ping");
    println!("{:?}", proxy.counters());

    let address = proxy.address();
    drop(proxy);
    assert!(ping(address).is_err());
    Ok(())
}
