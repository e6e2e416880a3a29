skopeo --insecure-policy copy -q --dest-tls-verify=false "oci:$debian/image:12" "docker://$registry/debian:12"
setpriv --pdeathsig KILL python3 -u -m http.server --bind 127.0.0.1 --directory "$debian/packages" 0 >../mirror.log 2>&1 &
soon grep -q port ../mirror.log
port=$(sed -n 's/.* port \([0-9]*\) .*/\1/p' ../mirror.log)

echo 'int answer(void) { return 0; }' >answer.c
echo 'int answer(void); int main(void) { return answer() != 13; }' >test.c
git add -A && git commit -qm 'A test that fails'

chock pull "$registry/debian:12"
start box --image "$registry/debian:12" --allow "mirror.test:$port" --resolve mirror.test=127.0.0.1

list='cd "$1"; find usr var -type d -printf "%p %m\n" -o -printf "%p %y %m %s %n %l %T@\n" | LC_ALL=C sort'
umoci unpack --rootless --image "$debian/image:12" ../bundle 2>/dev/null
chock exec box -- sh -c "$list" sh / | grep -v '^var/tmp' >../ours
sh -c "$list" sh ../bundle/rootfs | grep -v '^var/tmp' | diff - ../ours

inside "echo 'deb [trusted=yes] http://mirror.test:$port ./' >/etc/apt/sources.list
    apt-get -q update && apt-get -qy install --no-install-recommends gcc libc6-dev python3-pip python3-wheel"
inside 'mkdir /opt/tool; cd /opt/tool; echo "from setuptools import setup; setup(name=\"tool\", py_modules=[\"tool\"])" >setup.py
    touch tool.py; pip install -q --break-system-packages --no-index --no-build-isolation .; cd /; python3 -c "import tool"
    adduser --disabled-password --gecos "" tester; su tester -c "touch ~/mine"'

others=$(seq -f 'try-%g' 20)
chock checkpoint box ready
chock fork box@ready $others
chock stop box
for name in $others; do
    if chock exec "$name" -- sh -c "sed -i s/0/${name#try-}/ answer.c; gcc -o /tmp/test answer.c test.c && /tmp/test"; then
        best=$name
    fi
done
same "$best" try-13
chock apply "$best"
same "$(git status --short)" ' M answer.c'
grep 'return 13' answer.c

for name in $others; do chock stop "$name"; done
for name in box $others; do chock verify "$name"; done
chock log box --host mirror.test | grep mirror.test
chock rm -f box $others
chock images --remove "$registry/debian:12"
