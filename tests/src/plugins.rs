//! Reading what the plugin commands return.

use std::process::Command;

use rigboot_formats::command::output_of;
use serde_json::Value;

use crate::Data;

/// Returns the text of a file in a plugin's archive.
pub fn file_in(data: &Data, plugin: &Value, path: &str) -> String {
    output_of(Command::new("tar").arg("-xOf").arg(data.blob_path(&plugin["archive"])).arg(path))
        .unwrap()
}

pub fn names(plugins: &Value) -> Vec<&str> {
    plugins.as_array().unwrap().iter().map(|plugin| plugin["name"].as_str().unwrap()).collect()
}
