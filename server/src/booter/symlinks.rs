//! Gives the operator's symbolic links to an image whose init does not place them.

use rigboot_formats::environment::{
    Content, Environment, EnvironmentFile, PlacedLink, shell_quoted,
};
use rigboot_formats::image::{Image, PLACES_LINKS};

/// Any init runs the environment's scripts right after it has placed the files.
pub fn fit_to(environment: &mut Environment, image: Option<&Image>) {
    if environment.links.is_empty() || image.is_some_and(|image| image.has_feature(PLACES_LINKS)) {
        return;
    }
    let command = |PlacedLink { path, target }| {
        let [path, target] = [path, target].map(|text| shell_quoted(&text));
        format!("mkdir -p \"$(dirname {path})\" && ln -sfT -- {target} {path} || exit\n")
    };
    let content = Content::Shell(environment.links.drain(..).map(command).collect());
    environment.files.insert(0, EnvironmentFile { name: "links".into(), content });
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rigboot_formats::Blob;
    use rigboot_formats::command::output_of;

    use super::*;
    use crate::booter::samples;

    #[test]
    fn an_image_that_ignores_links_gets_a_script_that_makes_them() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("it's new/$(a)");
        let link = PlacedLink { path: path.display().to_string(), target: "-x y".into() };
        let fitted = |image: &Image| {
            let mut environment = Environment { links: vec![link.clone()], ..Default::default() };
            fit_to(&mut environment, Some(image));
            environment
        };
        let old = samples::image(Blob::of(b""));
        let Content::Shell(script) = &fitted(&old).files[0].content else { panic!("no script") };
        output_of(Command::new("sh").args(["-c", script])).unwrap();
        assert_eq!(path.read_link().unwrap().to_str(), Some("-x y"));
        let new = fitted(&Image { features: vec![PLACES_LINKS.into()], ..old });
        assert_eq!((new.links, new.files), (vec![link], vec![]));
    }
}
