//! Opens a node's WebSocket to the head.

use anyhow::{Context, Result};
use hyper::Method;
use rigboot_formats::wire::{LINK_PATH, MAX_MESSAGE_BYTES};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::client::{Endpoint, STALL_TIMEOUT, Stream};

pub type Link = WebSocketStream<Box<dyn Stream>>;

pub async fn connect(head: &Endpoint) -> Result<Link> {
    let mut request = format!("ws://rigboot{LINK_PATH}").into_client_request()?;
    request
        .headers_mut()
        .extend(head.request(Method::GET, LINK_PATH).body(())?.into_parts().0.headers);
    let config =
        WebSocketConfig::default().max_message_size(Some(MAX_MESSAGE_BYTES)).read_buffer_size(4096);
    let handshake =
        tokio_tungstenite::client_async_with_config(request, head.connect().await?, Some(config));
    Ok(tokio::time::timeout(STALL_TIMEOUT, handshake).await.context("the head does not answer")??.0)
}
