//! A node's WebSocket to the head.

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::SinkExt;
use hyper::Method;
use rigboot_formats::wire::{FromAgent, LINK_PATH, MAX_MESSAGE_BYTES};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::client::{Endpoint, STALL_TIMEOUT, Stream};

/// For as long as a link lasts, the head keeps a buffer of the size of its largest frame.
pub const FRAME_BYTES: usize = 2048;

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

pub async fn send(link: &mut Link, message: &FromAgent) -> Result<()> {
    let mut rest = Bytes::from(serde_json::to_vec(message)?);
    let mut kind = Data::Text;
    while !rest.is_empty() {
        let piece = rest.split_to(rest.len().min(FRAME_BYTES));
        link.feed(Message::Frame(Frame::message(piece, OpCode::Data(kind), rest.is_empty())))
            .await?;
        kind = Data::Continue;
    }
    Ok(link.flush().await?)
}
