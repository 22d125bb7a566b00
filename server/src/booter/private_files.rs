//! Adds a node's private files to the environment that it is sent.

use rigboot_formats::environment::{
    Content, Environment, EnvironmentFile, PlacedFile, shell_quoted,
};
use rigboot_formats::image::{Image, KEEPS_FILE_MODES};

/// A private file takes the place of a public one from a wider scope.
pub fn add(environment: &mut Environment, private: Vec<PlacedFile>, image: Option<&Image>) {
    if private.is_empty() {
        return;
    }
    // Any init runs the environment's scripts right after it has placed the files, and at boot
    // that is before any user can log in.
    if !image.is_some_and(|image| image.has_feature(KEEPS_FILE_MODES)) {
        let content = Content::Shell(private.iter().filter_map(chmod).collect());
        environment.files.insert(0, EnvironmentFile { name: "private files".into(), content });
    }
    environment.placed.retain(|public| private.iter().all(|file| file.path != public.path));
    environment.links.retain(|link| private.iter().all(|file| file.path != link.path));
    environment.placed.extend(private);
}

fn chmod(file: &PlacedFile) -> Option<String> {
    Some(format!("/bin/chmod {:o} {}\n", file.private_mode?, shell_quoted(&file.path)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::process::Command;

    use rigboot_formats::Blob;
    use rigboot_formats::command::output_of;

    use super::*;
    use crate::booter::samples;

    #[test]
    fn an_image_that_ignores_modes_gets_a_script_that_sets_them() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("it's $(a) key");
        rigboot_delivery::files::replace(&path, 0o644, "").unwrap();
        let file = PlacedFile {
            path: path.display().to_string(),
            executable: false,
            text: String::new(),
            private_mode: Some(0o640),
        };
        let scripts = |image: &Image| {
            let mut environment = Environment::default();
            add(&mut environment, vec![file.clone()], Some(image));
            environment.files
        };
        let old = samples::image(Blob::of(b""));
        let Content::Shell(script) = &scripts(&old)[0].content else { panic!("it is no script") };
        output_of(Command::new("sh").args(["-c", script])).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(scripts(&Image { features: vec![KEEPS_FILE_MODES.into()], ..old }), []);
    }
}
