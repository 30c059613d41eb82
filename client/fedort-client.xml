<?xml version="1.0" encoding="utf-8"?>
<!-- A Windows service, for WinSW 2. README.md has the steps. Change the server's name below. -->
<service>
  <id>fedort</id>
  <name>fedort client</name>
  <description>Trains a federated model on this machine's data.</description>
  <executable>%ProgramFiles%\fedort\Scripts\fedort.exe</executable>
  <arguments>client --server fed.example.org:8443 --credential device.pem --data data.npz --state-dir state --model newest.onnx</arguments>
  <workingdirectory>%ProgramData%\fedort-client</workingdirectory>
  <logpath>%ProgramData%\fedort-client\logs</logpath>
  <serviceaccount>
    <domain>NT AUTHORITY</domain>
    <user>LocalService</user>
  </serviceaccount>
  <onfailure action="restart" delay="60 sec"/>
  <!-- Training gives way to the machine's own job. -->
  <priority>idle</priority>
</service>
