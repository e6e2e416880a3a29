//! A web server on loopback that answers as a test tells it to, for the faults that a real registry does not have.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::common::image::{Image, digest};

pub struct Request {
    pub path: String,
    /// With the names in lower case.
    pub head: String,
    stream: TcpStream,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Promises all of `body`, and sends `sent` bytes of it.
    pub fn answer_in_part(&mut self, status: &str, body: &[u8], sent: usize) {
        let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
        _ = self.stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
    }

    /// `status` may go on with headers.
    pub fn answer(&mut self, status: &str, body: &[u8]) {
        self.answer_in_part(status, body, body.len());
    }

    /// What the path names in the image.
    pub fn wanted<'a>(&self, image: &'a Image) -> &'a [u8] {
        image.0.iter().find(|blob| self.path.ends_with(&digest(blob))).map_or(image.manifest(), Vec::as_slice)
    }
}

pub struct Mock {
    pub port: u16,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    pub fn start(mut serve: impl FnMut(&mut Request, u16) + Send + 'static) -> Result<Self> {
        let (listener, heads) = (TcpListener::bind("127.0.0.1:0")?, Arc::<Mutex<Vec<String>>>::default());
        let (port, seen) = (listener.local_addr()?.port(), Arc::clone(&heads));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
                let lower = |line: String| {
                    line.split_once(": ")
                        .map_or(line.clone(), |(name, value)| format!("{}: {value}", name.to_lowercase()))
                };
                let head = lines.map(lower).collect::<Vec<_>>().join("\n");
                seen.lock().unwrap().push(head.clone());
                serve(&mut Request { path: head.split(' ').nth(1).unwrap_or_default().into(), head, stream }, port);
            }
        });
        Ok(Self { port, heads })
    }

    pub fn has_seen(&self, words: &str) -> bool {
        self.heads.lock().unwrap().iter().any(|head| head.contains(words))
    }
}
