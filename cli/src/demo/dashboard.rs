//! Lets a browser on this machine reach the dashboard of the demo's head.

use anyhow::Result;
use rigboot_api::{IssuedToken, NewToken, paths};
use rigboot_lab::Network;
use tokio::net::{TcpListener, TcpStream};

use crate::context::Context;

/// The head listens here by default, on the loopback of the private network.
const ADDRESS: (&str, u16) = ("127.0.0.1", 8473);

pub struct DashboardProxy {
    listener: TcpListener,
    /// This URL holds an admin's token, so that opening it logs in.
    pub url: String,
}

impl DashboardProxy {
    /// Listens on this machine's loopback, at the head's usual port if that is free.
    pub async fn open(context: &Context) -> Result<Self> {
        let listener = match TcpListener::bind(ADDRESS).await {
            Ok(listener) => listener,
            Err(_) => TcpListener::bind((ADDRESS.0, 0)).await?,
        };
        let request = NewToken { name: "demo".parse()?, admin: true };
        let issued: IssuedToken = context.api().post(paths::TOKENS, &request).await?;
        let url = format!("http://{}/#token={}", listener.local_addr()?, issued.token);
        Ok(Self { listener, url })
    }

    /// Passes each connection on to the head, which only the private network can reach.
    pub async fn forward(&self, network: &Network) -> Result<()> {
        loop {
            let (mut browser, _) = self.listener.accept().await?;
            let Ok(head) = network.inside(|| std::net::TcpStream::connect(ADDRESS))? else {
                continue;
            };
            head.set_nonblocking(true)?;
            let mut head = TcpStream::from_std(head)?;
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut browser, &mut head).await },
            );
        }
    }
}
